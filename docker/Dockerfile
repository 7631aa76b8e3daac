# Two images, built from the repository's root:
#   docker build -f docker/Dockerfile --target server -t fedwitness-server .
#   docker build -f docker/Dockerfile --target client -t fedwitness-client .

FROM python:3.11-slim-bookworm AS build
# PyTorch's index of CPU builds saves several gigabytes where there is no GPU.
ARG TORCH_INDEX=""
RUN python -m venv /opt/fedwitness
ENV PATH=/opt/fedwitness/bin:$PATH
# The same ranges as pyproject.toml, which pins nothing.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch>=2.10" "torchvision>=0.25"
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
# What your own model or Flower app imports, such as "peft transformers". Each word is one requirement.
ARG REQUIREMENTS=""
# hadolint ignore=SC2086
RUN pip install --no-cache-dir . $REQUIREMENTS

FROM python:3.11-slim-bookworm AS base
RUN groupadd --gid 10001 fedwitness \
    && useradd --uid 10001 --gid 10001 --no-create-home fedwitness \
    && install -d -o 10001 -g 10001 -m 700 /runs /received
COPY --from=build /opt/fedwitness /opt/fedwitness
# HOME and USER let it run under any user id, with nothing writable but /tmp and its output.
ENV PATH=/opt/fedwitness/bin:$PATH HOME=/tmp USER=fedwitness PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["fedwitness"]

FROM base AS server
EXPOSE 9443
HEALTHCHECK --interval=30s --timeout=20s --start-period=5m \
    CMD ["fedwitness", "doctor", "/fed", "--quick", "--address", "127.0.0.1:9443"]
CMD ["server", "/config/fedwitness.toml", "--federation", "/fed", "--out", "/runs/run", "--listen", "0.0.0.0:9443"]

FROM base AS client
HEALTHCHECK --interval=60s --timeout=30s --start-period=2m \
    CMD ["fedwitness", "doctor", "/kit", "--quick"]
CMD ["client", "/kit", "--data", "/data", "--out", "/received"]
