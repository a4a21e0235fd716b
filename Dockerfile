FROM python:3.15-slim

# Triton builds a small launcher with the C compiler when it first runs on a GPU.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 batchscope \
    && install -d -o batchscope /cache

WORKDIR /app
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY server server
COPY client client
COPY loadtest loadtest
RUN pip install --no-cache-dir -c constraints.txt .

# Models, compiled kernels and measured ceilings all go to one volume.
ENV XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
VOLUME /cache
USER batchscope
EXPOSE 8000
CMD ["batchscope", "serve", "--host", "0.0.0.0"]
