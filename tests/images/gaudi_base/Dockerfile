# Makes a stand-in for Intel's PyTorch image from a base that has torch, and adds a stand-in for the
# plugin's repository. Intel's bridge and torchaudio's CPU build are there only by name.
ARG BASE
FROM ${BASE}
ARG TORCH_VERSION
ARG PACKAGES

COPY plugin /opt/plugin
RUN cd /usr/local/lib/python3.12/site-packages \
    && sed -i "s/^Version: .*/Version: $TORCH_VERSION/" torch-*.dist-info/METADATA \
    && mv torch-*.dist-info "torch-$TORCH_VERSION.dist-info" \
    && pip install --no-cache-dir --no-compile --no-deps wheel $PACKAGES \
    && for name in habana_torch_plugin-1.24.1 torchaudio-2.11.0; do mkdir "$name.dist-info" \
       && printf 'Name: %s\nVersion: %s\n' "${name%-*}" "${name#*-}" > "$name.dist-info/METADATA"; done
