# docker compose run --rm gpu sft --recipe gemma
# docker compose run --rm cpu sft --recipe demo
# TUNECRATE_API_KEY=... MODEL=demo docker compose --profile serve up serve
x-tunecrate: &tunecrate
  user: "${TUNECRATE_USER:-10001:10001}"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # One micro-batch and one checkpoint. `--dry_run` shows how much a checkpoint writes.
  stop_grace_period: 5m
  # Without a value, each is passed on from your environment if it is set there.
  environment:
    HF_TOKEN:
    WANDB_API_KEY:
    OPENAI_API_KEY:
    TUNECRATE_API_KEY:
    MLFLOW_TRACKING_URI:
    MLFLOW_TRACKING_USERNAME:
    MLFLOW_TRACKING_PASSWORD:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    AWS_ENDPOINT_URL_S3:
    AWS_SKIP_SIGNATURE:
    AWS_PROFILE:
    AWS_ROLE_ARN:
    GOOGLE_SERVICE_ACCOUNT_KEY:
    AZURE_STORAGE_ACCOUNT_NAME:
    AZURE_STORAGE_ACCOUNT_KEY:
    AZURE_STORAGE_SAS_KEY:
    AZURE_STORAGE_ENDPOINT:
    AZURE_TENANT_ID:
    AZURE_CLIENT_ID:
    AZURE_CLIENT_SECRET:
    TUNECRATE_LEASE_SECONDS:
    # These name files, so mount those, and give their paths inside the container.
    AWS_CONFIG_FILE:
    AWS_SHARED_CREDENTIALS_FILE:
    AWS_WEB_IDENTITY_TOKEN_FILE:
    GOOGLE_APPLICATION_CREDENTIALS:
    AZURE_FEDERATED_TOKEN_FILE:
  volumes:
    - ${DATA_DIR:-./data}:/data:ro
    - ${CACHE_DIR:-cache}:/cache
    - ${OUTPUTS_DIR:-outputs}:/outputs

services:
  gpu:
    <<: *tunecrate
    image: tunecrate
    build:
      context: .
      args:
        FLASH_ATTN: ${FLASH_ATTN:-off}
    command: [sft, --recipe, gemma]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *tunecrate
    image: tunecrate:cpu
    build:
      context: .
      args:
        FLAVOR: cpu
    command: [sft, --recipe, demo]

  # Inside a container the server must listen on every address, so it needs a key. The host publishes it on loopback.
  serve:
    <<: *tunecrate
    profiles: [serve]
    image: tunecrate:cpu
    build:
      context: .
      args:
        FLAVOR: cpu
    command: [serve, "${MODEL:-demo}", --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]

volumes:
  cache:
  outputs:
