"""What devices, edges and the studio say to each other about blobs, and how each checks what it hears."""
