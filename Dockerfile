# CUDA comes from torch's wheels, so the base is plain Debian and the host needs only its driver.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# constraints-cuda12.txt for drivers before 580, and for V100s.
ARG CONSTRAINTS=constraints.txt

# Triton and torch.compile build their glue code at run time, with g++ and Python's headers.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates g++ git python3-dev python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 lmkiln \
 && install -d -o lmkiln -g lmkiln /workspace

COPY . /usr/src/lmkiln
RUN python3 -m venv /opt/lmkiln \
 && /opt/lmkiln/bin/pip install --no-cache-dir uv \
 && /opt/lmkiln/bin/uv pip install --no-cache --compile-bytecode --python /opt/lmkiln \
      -c /usr/src/lmkiln/${CONSTRAINTS} "/usr/src/lmkiln[s3]"

# Measurements and compiled kernels are kept in the volume, so they outlive the container.
ENV PATH=/opt/lmkiln/bin:$PATH \
    LMKILN_CACHE=/workspace/.lmkiln/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER lmkiln
WORKDIR /workspace
VOLUME /workspace

# tini hands `docker stop`'s SIGTERM to lmkiln, which passes it down to the ranks.
ENTRYPOINT ["tini", "-s", "--", "lmkiln"]
CMD ["run"]
