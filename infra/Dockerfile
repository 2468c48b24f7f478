# Build from the root of the repository:
#   docker build --platform linux/amd64 --file infra/Dockerfile --tag registry.example.com/tda:0.1.0 .

# Keep kubectl within one minor version of the Kubernetes cluster that runs the CronJob.
ARG KUBECTL_VERSION=v1.34.1
FROM registry.k8s.io/kubectl:${KUBECTL_VERSION} AS kubectl

FROM python:3.14-slim-bookworm

# KubeRay's health probes call wget. Ray's cluster launcher reaches the workers with ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*
COPY --from=kubectl /bin/kubectl /usr/local/bin/kubectl

# torch and its CUDA libraries are most of the image, so they have a layer that changes to tda do not invalidate.
COPY constraints.txt /opt/tda/constraints.txt
RUN pip install --no-cache-dir --constraint /opt/tda/constraints.txt torch
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /opt/tda/constraints.txt '/source[delta,documents]'
COPY jobs/ /opt/tda/jobs/

# Ray's cluster launcher mounts the token as a file that only the host's first user, 1000, can read.
RUN useradd --uid 1000 --create-home tda && install --directory --owner tda /home/tda/.ray
USER 1000
WORKDIR /home/tda

# GKE mounts the NVIDIA driver's libraries here, and does not add them to the loader's search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Numba reuses compiled code only for the same CPU name and features, so name a level that all nodes share.
ENV HOME=/home/tda \
    HF_HOME=/home/tda/huggingface \
    NUMBA_CACHE_DIR=/home/tda/kernels \
    NUMBA_CPU_NAME=x86-64-v3 \
    NUMBA_CPU_FEATURES=+avx2 \
    RAY_USAGE_STATS_ENABLED=0

# Scoring one text downloads every model that the shipped detectors need, and compiles their kernels.
RUN python -c "import tda; tda.load_detector('thorough').score('They said that it would rain, and it did. ' * 8)"
ARG ENCODER=google-bert/bert-base-uncased
RUN python -c "import os; from tda.encoder.models.bert import Encoder; Encoder(os.environ['ENCODER'])"
RUN python -c "from tda.features.selfcheck import check_kernels; check_kernels()"

CMD ["tda", "--help"]
