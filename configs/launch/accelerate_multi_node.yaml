# For accelerate: eight nodes of eight GPUs.
# On each node, add --machine_rank N --main_process_ip HOST to `accelerate launch`.
# num_processes counts the GPUs of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 8
num_processes: 64
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
