"""The sequential Metal kernels, which serve both the selective scan and SSD."""
