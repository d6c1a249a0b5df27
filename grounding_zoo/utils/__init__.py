"""Console output, logging, devices and process-wide settings. This module imports nothing, so startup stays fast."""
