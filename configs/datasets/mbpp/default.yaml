# MBPP (Austin et al. 2021), CC BY 4.0. Its other configuration is `sanitized`.
name: mbpp
source: google-research-datasets/mbpp
hub_config: full
hub_splits: [train, validation, test]
official_splits: true
benchmark: true
