"""The built-in policies. A module holds one policy and is named after it, or holds kin that the registry lists."""
