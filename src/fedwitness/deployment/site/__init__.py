"""A site: its SuperNode, its training and its receipts. Nothing here knows a secret of the server's."""
