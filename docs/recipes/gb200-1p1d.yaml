# An example for `hta-replay placement`, with only the keys that it reads.
name: gb200-1p1d
resources:
  gpu_type: gb200
  gpus_per_node: 4
  prefill_nodes: 1
  prefill_workers: 1
  decode_nodes: 2
  decode_workers: 1
backend:
  type: vllm
  dp_launch_mode: per_gpu
  set_cuda_visible_devices: true
  vllm_config:
    prefill:
      data-parallel-size: 4
      enable-expert-parallel: true
    decode:
      data-parallel-size: 8
      enable-expert-parallel: true
