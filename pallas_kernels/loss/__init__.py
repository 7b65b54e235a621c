"""The products of a language model's head, with the cross-entropy in their epilogues."""
