# @package _global_
# A sweep's jobs as a Slurm array. Needs the `slurm` extra, and `out` on a shared file system.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 240
    max_num_timeout: 20  # a job that runs out of time is queued again, and resumes
    gpus_per_node: 1
    cpus_per_task: 4
    mem_gb: 16
    additional_parameters:
      requeue: true
