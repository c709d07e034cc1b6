FROM python:3.15-slim

# The CPU build of torch is several gigabytes smaller than the default one.
RUN pip install --no-cache-dir torch torchvision --index-url https://download.pytorch.org/whl/cpu

WORKDIR /opt/oodscope
COPY pyproject.toml README.md LICENSE ./
COPY core core
COPY dashboard dashboard
RUN pip install --no-cache-dir . \
    && useradd --create-home --uid 1000 oodscope \
    && install -d -o oodscope /study

USER oodscope
# Downloaded backbones and numba's compiled code go to the volume, and so outlive the container.
ENV HF_HOME=/study/.cache/huggingface TORCH_HOME=/study/.cache/torch NUMBA_CACHE_DIR=/study/.cache/numba
WORKDIR /study
VOLUME /study
EXPOSE 8501
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8501/_stcore/health', timeout=5)"]

ENTRYPOINT ["oodscope"]
CMD ["demo", "--host", "0.0.0.0", "--port", "8501", "--no-open"]
