"""What every layer shares: records, config, registry, logging and the run folder."""
