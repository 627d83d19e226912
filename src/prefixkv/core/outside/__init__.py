"""What the cache tells the world outside the pool: transfers to tiers, and events for routers."""
