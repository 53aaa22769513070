"""A thorough run's checks of the rules that only PTX has."""
