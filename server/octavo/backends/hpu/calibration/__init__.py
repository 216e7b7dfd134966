"""`octavo calibrate`: from sample prompts to a config that serves FP8 on Gaudi."""
