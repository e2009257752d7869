"""What the recipes that train URSA share."""
