# One node, with a whole copy of the model on each GPU. Set --num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
