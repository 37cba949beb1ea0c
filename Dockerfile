# Any glibc image with Python 3.9 or later and pip will do. The driver's init also runs sh, find, grep, awk, cut and
# mount. Do not add dmidecode: it changes the card IDs of 310P cards.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY . /src
WORKDIR /opt/ascend-device-plugin
# With a wheels/ directory in the build context, nothing is downloaded.
RUN if [ -d /src/wheels ]; then offline="--no-index --find-links /src/wheels"; fi \
    && python3 -m pip install --no-cache-dir --disable-pip-version-check --only-binary=:all: ${offline:-} \
        --target . -r /src/requirements.txt \
    && cp /src/ascend_device_plugin.py /src/deviceplugin_pb2.py /src/deviceplugin_pb2_grpc.py /src/config.yaml . \
    && python3 -m compileall -q -l . \
    && printf '#!/usr/bin/env python3\nimport ascend_device_plugin\n\nascend_device_plugin.run()\n' > ascend-device-plugin \
    && chmod -R a+rX . && chmod 755 ascend-device-plugin

FROM ${BASE_IMAGE}
COPY --from=build /opt/ascend-device-plugin /opt/ascend-device-plugin
ENV PATH=/opt/ascend-device-plugin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common
ENTRYPOINT ["ascend-device-plugin"]
