"""What every part needs: errors, element types, notes, safe files and child processes."""
