"""What is asked, checked and put in one normal form."""
