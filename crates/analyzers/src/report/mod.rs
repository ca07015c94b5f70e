//! What an analyzer found: typed tables, stack profiles and heat maps.
