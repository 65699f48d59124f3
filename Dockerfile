# Three targets, each with the entry point `baton` and none running as root:
#   base  the operator, the router and the command
#   cpu   base, and workers on CPUs
#   cuda  base, and workers on NVIDIA GPUs
#
#   docker build --target cpu --tag localhost/baton:dev .

# All three must have the same minor version of Python. BUILD_IMAGE also needs a C++ compiler.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim-bookworm
ARG BUILD_IMAGE=docker.io/library/python:3.12-bookworm
# This one must have nvcc, since a worker compiles the FlashInfer modules that the image lacks.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS wheel
COPY . /source
RUN python -m venv /build && /build/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${BASE_IMAGE} AS python
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 HOME=/tmp
RUN python -m venv /opt/baton

FROM python AS base
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[video]"
USER 65532:65532
ENTRYPOINT ["baton"]

FROM ${CUDA_IMAGE} AS cuda-python
# Triton builds its launcher with a C compiler and Python's headers, and keeps its kernels under HOME.
# NIXL's LIBFABRIC plugin needs hwloc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev python3-dev python3-venv ibverbs-providers librdmacm1t64 libhwloc15 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 HOME=/tmp
# This release of torch is built for the CUDA of CUDA_IMAGE.
RUN python3 -m venv /opt/baton && pip install torch==2.13.0

# This stage is long, so it takes only the files that it runs, and stays in the build cache when others change.
FROM cuda-python AS cuda-kernels
RUN pip install flashinfer-python==0.6.18.post1 "nvidia-cutlass-dsl<4.10" psutil
COPY lib/baton/utils/cgroups.py /source/baton/utils/
COPY lib/baton/kernels/cuda/jit_cache.py lib/baton/kernels/cuda/prebuild.py /source/baton/kernels/cuda/
# The compute capabilities to compile for. With none, each worker compiles what it needs.
ARG CUDA_ARCHITECTURES="8.0 8.9 9.0 10.0"
# The compilers that run at once. By default, as many as the builder's cores and memory allow.
ARG MAX_JOBS
RUN mkdir -p /opt/baton/share/baton \
    && for capability in ${CUDA_ARCHITECTURES}; do \
        PYTHONPATH=/source python -m baton.kernels.cuda.prebuild "${capability}" || exit; \
    done

FROM cuda-python AS cuda
COPY --from=cuda-kernels /opt/baton/share/baton /opt/baton/share/baton
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[cuda,video]"
USER 65532:65532
ENTRYPOINT ["baton"]

# Last, so that it is what a build with no target gives.
FROM python AS cpu
COPY scripts/install-torch.sh /usr/local/bin/
RUN install-torch.sh python
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[cpu,video]"
USER 65532:65532
ENTRYPOINT ["baton"]
