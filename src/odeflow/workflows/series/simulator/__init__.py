"""Neural ODEs for long or driven series: trained on windows, and run freely from a short history."""
