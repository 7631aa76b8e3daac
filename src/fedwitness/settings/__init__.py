"""The configuration file, validated."""

from fedwitness.settings.schema import Settings, load_settings, parse_settings

__all__ = ["Settings", "load_settings", "parse_settings"]
