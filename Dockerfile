# The image for `tpuinput launch --jobset`: JAX, libtpu and tpuinput. See docs/guides/gke.md.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/tpuinput
ENV PATH=/opt/tpuinput/bin:${PATH}
WORKDIR /source
# The list is whole, and is a layer of its own, which a change to the code does not rebuild.
COPY tpuinput/_launch/host/requirements-jax.txt ./
RUN pip install --no-cache-dir --no-deps --requirement requirements-jax.txt
COPY pyproject.toml CMakeLists.txt README.md ./
COPY tpuinput tpuinput
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
    && pip uninstall --yes cmake nanobind ninja scikit-build-core uv

FROM ${BASE}
COPY --from=build /opt/tpuinput /opt/tpuinput
ENV PATH=/opt/tpuinput/bin:${PATH} PYTHONUNBUFFERED=1
# The variables keep libtpu from looking for chips and for a metadata server.
RUN JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_LOAD_LIBRARY=0 \
    python -c "import gcsfs, grain, tpuinput._launch.gke.pod, tpuinput._train.jax.backend"
# With no shell in between, SIGTERM reaches the trainer, which then saves.
ENTRYPOINT ["tpuinput"]
CMD ["--help"]
