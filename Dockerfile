# The studio, with CUDA 13 from wheels. The driver is the host's. See docs/installation.md.
FROM python:3.11.13-slim-bookworm

WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --requirement requirements.txt --constraint constraints.txt

RUN useradd --create-home --uid 1000 nautilus && install --directory --owner nautilus /data
USER nautilus
WORKDIR /home/nautilus
ENV NAUTILUS_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data

EXPOSE 8501
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501, timeout=5); c.request('GET', '/_stcore/health'); assert c.getresponse().status == 200"]
CMD ["nautilusc", "app", "--host", "0.0.0.0", "--port", "8501", "--no-browser"]
