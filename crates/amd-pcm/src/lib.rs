//! Parser, supervisor and Prometheus metrics for AMDuProfPcm.
