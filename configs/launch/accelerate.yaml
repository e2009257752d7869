# For accelerate: eight GPUs of one node.
# accelerate launch --config_file accelerate.yaml -m trainer config=FILE
# With this file, accelerate only starts the processes. Sharding and precision are trainer settings.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
use_cpu: false
