"""What keeps a fit right on hard data: aliasing, separation, other peaks and edges."""
