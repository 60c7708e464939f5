# docker compose --file docker/compose.yaml up --build
name: dynpg

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      CUDA: ${CUDA:-}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  train:
    <<: *service
    command: [fit, FrozenLake8x8-v1]
    volumes: ["runs:/work/runs"]
    # Time to write a checkpoint after SIGTERM.
    stop_grace_period: 1m

  tensorboard:
    <<: *service
    entrypoint: [tensorboard]
    command: [--logdir, runs, --host, 0.0.0.0, --port, "6006"]
    volumes: ["runs:/work/runs:ro"]
    # TensorBoard has no login, so only this machine may reach it.
    ports: ["127.0.0.1:${TENSORBOARD_PORT:-6006}:6006"]

volumes:
  runs:
