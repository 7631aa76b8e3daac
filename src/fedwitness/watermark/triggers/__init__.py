"""DUW's triggers: inputs that a copy decodes to its client. They rank clients, and accuse nobody."""
