

count	

n