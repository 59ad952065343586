"""What every package uses: errors, settings, stored files, ranks and stop signals. None of it imports torch."""
