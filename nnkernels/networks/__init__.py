"""What a network is: layers, activations, named models and their JSON form."""
