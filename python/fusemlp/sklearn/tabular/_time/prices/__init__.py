"""The elasticities of prices, and of like columns."""
