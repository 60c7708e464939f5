# Build from the repository's root: docker build --file docker/Dockerfile --tag dynpg .
FROM python:3.11-slim AS build

# Empty for the CPU; otherwise one of PyTorch's CUDA builds, such as cu130.
ARG CUDA=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# PyTorch is most of the image, so it has a layer that source changes do not rebuild.
COPY constraints.txt ./
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --constraint constraints.txt torch \
        --index-url "https://download.pytorch.org/whl/${CUDA:-cpu}"

COPY LICENSE README.md pyproject.toml setup.cfg ./
COPY dynpg_torch dynpg_torch
RUN /opt/venv/bin/pip install --constraint constraints.txt ".[onnx]"

FROM python:3.11-slim

RUN useradd --uid 1000 --user-group --home-dir /tmp dynpg \
    && install --directory --owner dynpg --group dynpg /work /work/runs
COPY --from=build /opt/venv /opt/venv

# Caches go under HOME. USER lets PyTorch name its own when --user gives an id with no account.
ENV PATH="/opt/venv/bin:$PATH" HOME=/tmp USER=dynpg PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["dynpg"]
CMD ["fit", "FrozenLake8x8-v1"]
