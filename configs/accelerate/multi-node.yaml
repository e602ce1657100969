# Two nodes of 8 GPUs. Launch on each, with --machine_rank N --main_process_ip <the first node>.
# For FSDP2, give fsdp2.yaml those flags, and --num_machines, --num_processes and --main_process_port.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
