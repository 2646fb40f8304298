"""A folder job spread over Ray Data's workers. Nothing else imports Ray."""
