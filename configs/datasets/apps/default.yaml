# APPS (Hendrycks et al. 2021), MIT licence. A local file has no official splits, so ratios apply.
name: apps
source: codeparrot/apps
hub_splits: [train.jsonl, test.jsonl]
official_splits: true
