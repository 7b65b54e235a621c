"""The GEMMs of a transformer layer, with everything between them in their epilogues."""
