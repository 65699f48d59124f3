# The image for gpu-efa.yaml: Baton's cuda target, which has libhwloc.so.15, and AWS's libfabric.
# This has not yet been built.
#
#   docker build --target cuda --tag localhost/baton-cuda:dev .
#   docker build --file examples/gpu-efa.Dockerfile --tag registry.example.com/baton-cuda-efa:0.1.0 examples
ARG BATON_IMAGE=localhost/baton-cuda:dev
FROM ${BATON_IMAGE}
ARG EFA_INSTALLER_VERSION=1.47.0
USER root
ADD https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_INSTALLER_VERSION}.tar.gz /tmp/efa.tar.gz
# The node has the kernel module and sets the limits.
RUN apt-get update \
    && tar --extract --file /tmp/efa.tar.gz --directory /tmp \
    && cd /tmp/aws-efa-installer \
    && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
    && echo /opt/amazon/efa/lib > /etc/ld.so.conf.d/000-libfabric.conf \
    && ldconfig \
    && rm -rf /tmp/efa.tar.gz /tmp/aws-efa-installer /var/lib/apt/lists/*
USER 65532:65532
