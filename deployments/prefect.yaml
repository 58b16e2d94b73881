# The deployments for Prefect's own CLI, for those who keep theirs in version control.
# `ckptflow deploy` makes one for each source, with its schedule, and adds the alerts.
#
#   export CKPTFLOW_CONFIG=/absolute/path/ckptflow.toml CKPTFLOW_POOL=ckptflow
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
name: ckptflow

# The workers have the ckptflow package installed, so there is no code to build or fetch.
build: []
push: []
pull: []

definitions:
  pool: &pool
    name: "{{ $CKPTFLOW_POOL }}"
    job_variables:
      env:
        DO_NOT_TRACK: "1"
  parameters: &parameters
    config: "{{ $CKPTFLOW_CONFIG }}"
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: ENQUEUE  # the flow itself cancels the scheduled runs that wait

deployments:
  - name: all-sources
    entrypoint: ckptflow.flows.lifecycle.lifecycle
    tags: [Archive new checkpoints]
    work_pool: *pool
    parameters:
      <<: *parameters
      share_with: upload/upload-all-sources
    concurrency_limit: *one_at_a_time
    schedules:
      - interval: 600

  - name: upload-all-sources
    entrypoint: ckptflow.flows.upload.upload
    tags: [Help with uploads]
    work_pool: *pool
    parameters: *parameters

  - name: verify-all-sources
    entrypoint: ckptflow.flows.verify.verify
    tags: [Check the archive for damage]
    work_pool: *pool
    parameters: *parameters
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC

  - name: restore-all-sources
    entrypoint: ckptflow.flows.restore.restore
    tags: [Copy or restore a checkpoint]
    work_pool: *pool
    parameters: *parameters

  - name: retention-all-sources
    entrypoint: ckptflow.flows.retention.retention
    tags: [Plan or apply deletions]
    work_pool: *pool
    parameters: *parameters
