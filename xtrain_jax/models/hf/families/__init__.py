"""One module for each `model_type`. `config_file.Family` says what each provides."""
