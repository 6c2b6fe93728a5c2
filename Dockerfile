# Debian's Python, because no other can import Debian's pyverbs.
FROM docker.io/library/debian:bookworm-slim AS system
# pyverbs drags in udev, which never runs here and whose hardware database takes 20 MB.
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        ibverbs-providers libstdc++6 python3 python3-pyverbs \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/log/apt/* /usr/lib/udev/hwdb.*

# pip lives in an environment of its own, which stays behind.
FROM system AS tools
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends python3-venv \
    && python3 -m venv /opt/tools \
    && python3 -m venv --without-pip --system-site-packages /opt/devplugin
ENV PATH=/opt/tools/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# pip byte-compiles what it installs. Python could not do so later, on a read-only root.
# The pins are complete. Left to resolve them, Debian's pip looks past a pin that lacks its extras.
FROM tools AS dependencies
COPY deploy/requirements.txt deploy/requirements-build.txt /src/
RUN pip install --quiet --require-hashes --only-binary :all: -r /src/requirements-build.txt \
    && pip --python /opt/devplugin/bin/python install --quiet --ignore-installed --no-deps \
        --require-hashes --only-binary :all: -r /src/requirements.txt

# With no index, the install fails if the pins no longer satisfy pyproject.toml.
FROM dependencies AS plugin
COPY pyproject.toml README.md /src/
COPY devplugin /src/devplugin
RUN pip wheel --quiet --no-deps --no-build-isolation --wheel-dir /wheel /src \
    && pip --python /opt/devplugin/bin/python install --quiet --no-index \
        --no-warn-script-location --root /staged /wheel/*.whl

FROM system
COPY --from=dependencies /opt/devplugin /opt/devplugin
COPY --from=plugin /staged/opt/devplugin /opt/devplugin
ENV PATH=/opt/devplugin/bin:$PATH
ENTRYPOINT ["devplugin"]
CMD ["serve"]
