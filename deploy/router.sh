#!/bin/sh
# vllm-router, tuned for Octavo. Later flags win: router.sh --worker-urls URL URL --port 9000
#
# By default it keeps a prefix on one replica until that is 64 requests ahead, and shuns a restarted
# replica for so long that restarting the next one leaves it with none.
exec vllm-router \
    --policy cache_aware \
    --balance-abs-threshold 4 \
    --worker-startup-check-interval 1 \
    --health-check-interval-secs 1 \
    --health-failure-threshold 2 \
    --health-success-threshold 1 \
    --cb-failure-threshold 2 \
    --cb-timeout-duration-secs 1 \
    "$@"
