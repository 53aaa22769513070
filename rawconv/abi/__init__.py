"""Parameter types, signatures, C prototypes and the packer."""
