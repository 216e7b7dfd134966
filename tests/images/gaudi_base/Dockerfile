# Stands in for Intel's PyTorch image, and holds a stand-in for the plugin's repository.
# Intel's bridge and torchaudio's CPU build are there only by name.
ARG BASE
FROM ${BASE}
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_VERSION
ARG PACKAGES

ENV PATH=/opt/octavo/bin:$PATH
COPY plugin /opt/plugin
RUN python3 -m venv /opt/octavo \
    && pip install --no-cache-dir --no-compile --no-deps --index-url "$TORCH_INDEX" torch \
    && cd /opt/octavo/lib/*/site-packages \
    && sed -i "s/^Version: .*/Version: $TORCH_VERSION/" torch-*.dist-info/METADATA \
    && mv torch-*.dist-info "torch-$TORCH_VERSION.dist-info" \
    && pip install --no-cache-dir --no-compile --no-deps $PACKAGES \
    && pip install --no-cache-dir --no-compile torch wheel \
    && for name in habana_torch_plugin-1.24.1 torchaudio-2.11.0; do mkdir "$name.dist-info" \
       && printf 'Name: %s\nVersion: %s\n' "${name%-*}" "${name#*-}" > "$name.dist-info/METADATA"; done
