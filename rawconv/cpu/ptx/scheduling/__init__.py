"""Which threads run next."""
