"""What every layer may use: ranks, files, uploads and deferred initialisation."""
