"""What the release 316b5d4 promised. `make released-fixtures` writes promises.json and files/ again."""
