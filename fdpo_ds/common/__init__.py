"""What every package uses: errors, settings, stored files and the cluster around a process."""
